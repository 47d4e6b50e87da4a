"""How one case runs on one environment."""
