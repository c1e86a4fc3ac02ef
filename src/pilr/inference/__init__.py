"""From terms and readings to a posterior: the objective, its units, tuning, starts, Gauss-Newton and checks."""
