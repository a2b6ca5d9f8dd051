"""The subcommands of `device-ctl`."""
