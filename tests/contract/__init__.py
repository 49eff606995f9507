"""What every back end must compute: a test that takes `backend` runs on each of them."""
