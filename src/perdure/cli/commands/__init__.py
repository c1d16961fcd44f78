"""The subcommands, in modules by subject. Only the module of the one that runs is imported."""
