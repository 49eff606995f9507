"""What must stay as it is for a converted forward to stand for the stock one."""
