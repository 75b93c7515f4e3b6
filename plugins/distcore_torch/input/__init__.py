"""Input: `DataLoader`s of global batches, and the random generators that they draw from."""
