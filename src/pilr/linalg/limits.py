"""The thresholds that several routes share."""

#: Cholesky solves up to this condition number, where each refinement still gains three digits.
REFINABLE = 1e13
#: Variances and determinants cannot be refined, so they take Cholesky only up to this one, which leaves six digits.
PRECISE = 1e10
#: A solve that is neither refined nor checked keeps ten digits up to this one.
BENIGN = 1e6
#: Below this share of its row, an entry is too small to be the pivot in a proof that rows are independent.
LEAST_PIVOT = 1e-10
#: A route in the n observations pays while n^2 is at most this many times d. Past that, a sparse factor is cheaper.
KERNEL_PAYS = 50
#: Costs are rough seconds on one core. They only put routes in order, so a factor of two seldom matters.
SECONDS_PER_FLOP = 3e-11
#: Below this many entries, waking a second thread takes longer than a pass over the array.
WORTH_A_THREAD = 10**5
#: BLAS gains by threads on the Cholesky factor or the products of an n x n matrix from this n on.
LARGE_SQUARE = 500
#: An SVD's rounding is taken as eps times the matrix's larger side, but never as less than eps times this.
LEAST_ROUNDINGS = 16
#: Stepping multiplies rounding errors by the growth of the solutions. Past this, beside what a stable recurrence on
#: several levels gains from their number, a route that steps hands over.
GROWTH = 1e3
#: So it does if two ways to reach the later levels differ by more than this in value, or in the norm |Lw|.
DRIFT = 1e-9
ROUGH_DRIFT = 0.03
#: Projections that find the mean under a smoothness norm, each of which leaves some rounding for the next.
PROJECTIONS = 3
