"""Files in a home: folders that hold a record, and the files that the record names."""
