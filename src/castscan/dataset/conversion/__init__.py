"""Write a dataset in another label format."""
