"""The HTTP gateway, which serves guest ports at authenticated URLs."""
