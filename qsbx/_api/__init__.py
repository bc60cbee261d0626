"""The public handles, which turn each method into requests on a transport."""
