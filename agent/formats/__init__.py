"""The field's formats: FlashInfer Trace, SOL-ExecBench and KernelBench."""
