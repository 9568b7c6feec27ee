"""The warm parent process, which forks and contains all the others."""
