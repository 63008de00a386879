"""The readers of the estimators' older formats, and the parts that only those hold. All are frozen."""
