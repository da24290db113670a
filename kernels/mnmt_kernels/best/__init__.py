"""The few log-probabilities of each row that beam search reads."""
