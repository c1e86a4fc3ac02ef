"""Reference solutions on periodic boxes, by a method that shares nothing with pilr: Fourier modes and ETDRK4."""

import functools

import numpy as np
from scipy.fft import irfft, irfft2, rfft, rfft2

#: The weights of ETDRK4 cancel near a rate of zero, so each is a mean over this many points of a circle round it.
CONTOUR = 32


def etdrk4(rates, forcing, modes, t, substeps):
    """The modes at the evenly spaced times `t`, where modes' = rates * modes + forcing(modes).

    It is Cox and Matthews' scheme, with Kassam and Trefethen's contour.
    """
    h = (t[1] - t[0]) / substeps
    z = h * rates[..., None] + np.exp(2j * np.pi * (np.arange(CONTOUR) + 0.5) / CONTOUR)
    half, whole = np.exp(h * rates / 2), np.exp(h * rates)
    lead = h * np.mean((np.exp(z / 2) - 1) / z, -1)
    first = h * np.mean((np.exp(z) * (4 - 3 * z + z**2) - 4 - z) / z**3, -1)
    middle = h * np.mean((np.exp(z) * (z - 2) + 2 + z) / z**3, -1)
    last = h * np.mean((np.exp(z) * (4 - z) - 4 - 3 * z - z**2) / z**3, -1)
    levels = [modes]
    for _ in t[1:]:
        for _ in range(substeps):
            at_start = forcing(modes)
            a = half * modes + lead * at_start
            at_a = forcing(a)
            at_b = forcing(half * modes + lead * at_a)
            at_c = forcing(half * a + lead * (2 * at_b - at_start))
            modes = whole * modes + first * at_start + 2 * middle * (at_a + at_b) + last * at_c
        levels.append(modes)
    return np.array(levels)


def advected(symbol, initial, length, t, substeps):
    """u, shape (times, nodes), where u_t + u*u_x is the linear operator with the `symbol`, a function of k."""
    k = 2 * np.pi * np.fft.rfftfreq(len(initial), length / len(initial))
    return irfft(etdrk4(symbol(k), lambda modes: -0.5j * k * rfft(irfft(modes) ** 2), rfft(initial), t, substeps))


def wavenumbers(nodes):
    """Those of `rfft2` along x and y, on a square of side 2 pi."""
    return np.meshgrid(np.fft.fftfreq(nodes, 1 / nodes), np.fft.rfftfreq(nodes, 1 / nodes), indexing="ij")


def fisher_kpp(diffusivity, initial, t, substeps):
    """u, shape (times, nodes, nodes), at a rate of growth of 1."""
    kx, ky = wavenumbers(len(initial))
    rates = 1 - diffusivity * (kx**2 + ky**2)
    return irfft2(etdrk4(rates, lambda modes: -rfft2(irfft2(modes) ** 2), rfft2(initial), t, substeps))


def gray_scott(Du, Dv, F, k, initial, t, substeps):
    """u and v, shape (times, 2, nodes, nodes)."""
    kx, ky = wavenumbers(initial.shape[-1])
    rates = -np.array([Du * (kx**2 + ky**2) + F, Dv * (kx**2 + ky**2) + F + k])

    def forcing(modes):
        u, v = irfft2(modes)
        return rfft2([F - u * v**2, u * v**2])

    return irfft2(etdrk4(rates, forcing, rfft2(initial), t, substeps))


def _carried(kx, ky, vorticity):
    psi = vorticity / np.maximum(kx**2 + ky**2, 1)
    psi_x, psi_y, w_x, w_y = (irfft2(1j * k * modes) for modes in (psi, vorticity) for k in (kx, ky))
    return rfft2(psi_x * w_y - psi_y * w_x)


def vorticity(viscosity, initial, t, substeps):
    """That of an incompressible flow, shape (times, nodes, nodes)."""
    kx, ky = wavenumbers(len(initial))
    return irfft2(
        etdrk4(-viscosity * (kx**2 + ky**2), functools.partial(_carried, kx, ky), rfft2(initial), t, substeps)
    )
