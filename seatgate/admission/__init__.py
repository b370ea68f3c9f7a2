"""What the model will read, how many tokens that is, and whether it read them all."""
