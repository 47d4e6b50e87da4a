"""The values that the other packages share: cases, outcomes, results, settings, and what is known of machines."""
