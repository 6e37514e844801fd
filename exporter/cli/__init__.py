"""The commands. Each imports the toolchain only after its arguments are parsed, so that --help is instant."""
