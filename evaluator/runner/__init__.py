"""The processes that run a candidate: a runner, or one under NVIDIA's sanitizer or profiler."""
