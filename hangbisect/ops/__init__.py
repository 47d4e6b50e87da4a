"""The ops: one small file each. `catalogue` registers them, and `script` turns a case into its repro."""
