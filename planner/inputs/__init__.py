"""What a plan is made from, as plain frozen data: tables, their settings and sharders, and the cluster."""
