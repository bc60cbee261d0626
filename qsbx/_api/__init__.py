"""The public handles. They are written once, over the seam."""
