"""The commands. Each imports the loop, git, Jinja and the SDK only when it runs, so that the quick ones stay quick."""
