"""What is known of machines: their facts, GFX targets and the flags that bear on a GPU."""
