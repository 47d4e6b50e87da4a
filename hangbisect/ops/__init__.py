"""The ops: one small file each, registered in `catalogue`."""
