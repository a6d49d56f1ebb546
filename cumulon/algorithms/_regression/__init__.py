"""Linear models: ridge and logistic regression."""
