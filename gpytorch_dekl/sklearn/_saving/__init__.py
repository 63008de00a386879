"""The estimators' files, and the parts that they add to the plugin's closed list."""
