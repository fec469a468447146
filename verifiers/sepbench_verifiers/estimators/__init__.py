"""Fitted estimators that follow scikit-learn: their pipelines, linear models and perceptrons."""
