"""SSD300 and SiamRPN, as plain modules."""
