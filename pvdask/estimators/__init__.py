"""The scikit-learn surface: parameters, validation, fitted state and saving."""
