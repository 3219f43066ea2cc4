"""The padded route: one call on the padded tensor, with a rule for each operation."""
