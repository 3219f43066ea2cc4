"""The `seqbatch` command. Each subcommand imports what it needs, so `plan` needs no torch."""
