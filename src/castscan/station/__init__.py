"""Production inspection: each record is stored before it is reported."""
