"""Beyond a prediction: how sure it is, what it rests on, and which entry would improve it."""
