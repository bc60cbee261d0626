"""E2B's API, for its SDKs. Their source is the specification."""
