"""Real processes under random faults, and a ledger of every frame. docs/soak.md has the rules."""
