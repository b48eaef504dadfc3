"""Reading, checking and writing files. None of the method is here."""
