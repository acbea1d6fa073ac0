"""Ways to solve with the covariance of the data. Nothing here knows a kernel's formula."""
