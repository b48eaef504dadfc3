"""Other people's networks and their weights: Inception, LPIPS, kl-f4 and TAESD3."""
