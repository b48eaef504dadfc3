"""The methods that the papers compare with. Each writes the same output folder as `sample.py`."""
