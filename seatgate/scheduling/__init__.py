"""Who goes next, at the tokenizer and at the model."""
