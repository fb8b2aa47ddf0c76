"""What there is: servers, lanes, routes and devices, their health, and the leases on them."""
