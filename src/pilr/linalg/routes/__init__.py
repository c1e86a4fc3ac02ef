"""The table of routes. To add one, write its file and list it here."""

from pilr.linalg.route import Route
from pilr.linalg.routes import cyclic, dense, frontal, modal, square, stepping, sweep

ROUTES: tuple[Route, ...] = (
    stepping.Stepping(),
    modal.ModalBasis(),
    modal.ModalKernel(),
    sweep.Sweep(),
    cyclic.Cyclic(),
    dense.DenseCholesky(),
    dense.DenseSVD(),
    dense.DenseQR(),
    square.FrontalLU(),
    frontal.FrontalKernel(),
    frontal.FrontalCholesky(),
    frontal.FrontalQR(),
    frontal.FrontalLeastNorm(),
)
