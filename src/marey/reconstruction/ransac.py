"""Triangulation kernels: RANSAC over pairs of rays, then a robust Gauss-Newton refit of the reprojection error.

Each view of a point is one row of a work table. The row holds a 3 × 4 matrix that maps a world point to (du × depth, dv
× depth, depth), where (du, dv) is the residual in pixels, with the lens linearized at the keypoint.
"""

import math

import numpy as np

from marey.cameras.lens_models import CENTRE, POSE, kernel, multiply_affine_row, project_point, undistort_point
from marey.core.arrays import Bools, Floats

U, V, DEPTH, ORIGIN, RAY, WEIGHT, CAMERA, RESIDUAL, COLUMNS = 0, 4, 8, 12, 15, 18, 19, 20, 21

MIN_SINE_SQUARED = math.sin(math.radians(1.0)) ** 2
"""Rays within a degree of parallel fix no point."""
HUBER_FRACTION = 0.14
"""The fraction of the threshold beyond which a residual's loss is linear instead of quadratic (Huber loss)."""
MAX_STEPS = 12


@kernel
def _load_views(lenses: Floats, xy: Floats, weights: Floats, i: int, min_weight: float, views: Floats) -> int:
    """Fill in a row for each camera that sees sample `i`, and return their number."""
    n = 0
    for c in range(len(lenses)):
        if not (weights[c, i] >= min_weight and weights[c, i] > 0.0):
            continue
        x, y, ux, uy, vx, vy = undistort_point(lenses, c, xy[c, i, 0], xy[c, i, 1], 0.5)
        if math.isnan(x):
            continue
        for k in range(4):
            depth = lenses[c, POSE + 8 + k]
            dx, dy = lenses[c, POSE + k] - x * depth, lenses[c, POSE + 4 + k] - y * depth
            views[n, U + k], views[n, V + k], views[n, DEPTH + k] = ux * dx + uy * dy, vx * dx + vy * dy, depth
        unit = 1.0 / math.sqrt(x * x + y * y + 1.0)
        for k in range(3):
            views[n, ORIGIN + k] = lenses[c, CENTRE + k]
            views[n, RAY + k] = unit * (x * lenses[c, POSE + k] + y * lenses[c, POSE + 4 + k] + lenses[c, POSE + 8 + k])
        views[n, WEIGHT], views[n, CAMERA] = weights[c, i], c
        n += 1
    return n


@kernel
def compute_closest_approach(cosine: float, along_a: float, along_b: float) -> tuple[float, float]:
    """How far along two unit rays they pass closest; NaN if they are parallel or that is behind a camera.

    The arguments are the dot products of the rays with each other and of each with the baseline from a to b.
    """
    sine_squared = 1.0 - cosine * cosine
    s, t = (along_a - cosine * along_b) / sine_squared, (cosine * along_a - along_b) / sine_squared
    return (s, t) if sine_squared > MIN_SINE_SQUARED and s > 0.0 and t > 0.0 else (math.nan, math.nan)


@kernel
def _triangulate_pair(views: Floats, a: int, b: int) -> tuple[float, float, float]:
    """Where two rays pass closest, nearer to the ray of the nearer camera."""
    cosine = along_a = along_b = 0.0
    for k in range(3):
        baseline = views[b, ORIGIN + k] - views[a, ORIGIN + k]
        cosine += views[a, RAY + k] * views[b, RAY + k]
        along_a += views[a, RAY + k] * baseline
        along_b += views[b, RAY + k] * baseline
    s, t = compute_closest_approach(cosine, along_a, along_b)
    wa, wb = t / (s + t), s / (s + t)
    return (
        wa * (views[a, ORIGIN] + s * views[a, RAY]) + wb * (views[b, ORIGIN] + t * views[b, RAY]),
        wa * (views[a, ORIGIN + 1] + s * views[a, RAY + 1]) + wb * (views[b, ORIGIN + 1] + t * views[b, RAY + 1]),
        wa * (views[a, ORIGIN + 2] + s * views[a, RAY + 2]) + wb * (views[b, ORIGIN + 2] + t * views[b, RAY + 2]),
    )


@kernel
def _score_point(views: Floats, n: int, x: float, y: float, z: float, threshold: float) -> tuple[float, int]:
    """Return the weighted sum of residuals, each capped at `threshold`, and the inlier count. Stores each residual."""
    cost, inliers = 0.0, 0
    for a in range(n):
        depth = multiply_affine_row(views, a, DEPTH, x, y, z)
        residual_norm = (
            math.sqrt(multiply_affine_row(views, a, U, x, y, z) ** 2 + multiply_affine_row(views, a, V, x, y, z) ** 2)
            / depth
        )
        views[a, RESIDUAL] = residual_norm if depth > 0.0 else math.inf
        cost += views[a, WEIGHT] * min(views[a, RESIDUAL], threshold)
        inliers += views[a, RESIDUAL] < threshold
    return cost, inliers


@kernel
def _find_best_pair(views: Floats, n: int, threshold: float) -> tuple[float, float, float]:
    """Return the two-ray intersection with the best support, stopping early at one that a clear majority supports."""
    best, lowest = (math.nan, math.nan, math.nan), math.inf
    for gap in range(1, n):
        for a in range(n - gap):
            x, y, z = _triangulate_pair(views, a, a + gap)
            if math.isnan(x):
                continue
            cost, inliers = _score_point(views, n, x, y, z, threshold)
            if inliers == n or (inliers >= 4 and 2 * inliers > n + 1):
                return x, y, z
            if inliers >= 2 and cost < lowest:
                best, lowest = (x, y, z), cost
    return best


@kernel
def _step_gauss_newton(
    views: Floats, n: int, x: float, y: float, z: float, threshold: float, huber_delta: float
) -> tuple[float, ...]:
    """One reweighted Gauss-Newton step on the inliers: the new point and the mean squared move in pixels."""
    xx = xy = xz = yy = yz = zz = gx = gy = gz = total = 0.0
    for a in range(n):
        inverse = 1.0 / multiply_affine_row(views, a, DEPTH, x, y, z)
        du, dv = (
            multiply_affine_row(views, a, U, x, y, z) * inverse,
            multiply_affine_row(views, a, V, x, y, z) * inverse,
        )
        residual_norm = math.sqrt(du * du + dv * dv)
        if not (inverse > 0.0 and residual_norm < threshold):
            continue
        weight = views[a, WEIGHT] / max(residual_norm, huber_delta)
        total += weight
        for row in range(U, DEPTH, V - U):
            residual = du if row == U else dv
            jx = (views[a, row] - residual * views[a, DEPTH]) * inverse
            jy = (views[a, row + 1] - residual * views[a, DEPTH + 1]) * inverse
            jz = (views[a, row + 2] - residual * views[a, DEPTH + 2]) * inverse
            wx, wy, wz = weight * jx, weight * jy, weight * jz
            xx, xy, xz, yy, yz, zz = xx + wx * jx, xy + wx * jy, xz + wx * jz, yy + wy * jy, yz + wy * jz, zz + wz * jz
            gx, gy, gz = gx + wx * residual, gy + wy * residual, gz + wz * residual
    cxx, cxy, cxz = yy * zz - yz * yz, xz * yz - xy * zz, xy * yz - xz * yy
    cyy, cyz, czz = xx * zz - xz * xz, xy * xz - xx * yz, xx * yy - xy * xy
    determinant = xx * cxx + xy * cxy + xz * cxz
    if not determinant > 1e-9 * (xx + yy + zz) ** 3:
        return math.nan, math.nan, math.nan, 0.0
    dx = (cxx * gx + cxy * gy + cxz * gz) / determinant
    dy = (cxy * gx + cyy * gy + cyz * gz) / determinant
    dz = (cxz * gx + cyz * gy + czz * gz) / determinant
    return x - dx, y - dy, z - dz, (dx * gx + dy * gy + dz * gz) / total


@kernel
def _fit_point(views: Floats, n: int, threshold: float, huber_delta: float) -> tuple[float, float, float]:
    x, y, z = _find_best_pair(views, n, threshold)
    for _ in range(MAX_STEPS):
        x, y, z, squared_step = _step_gauss_newton(views, n, x, y, z, threshold, huber_delta)
        if not squared_step > (0.05 * huber_delta) ** 2:
            break
    if _score_point(views, n, x, y, z, threshold)[1] < 2:
        return math.nan, math.nan, math.nan
    return x, y, z


@kernel
def fit_samples(
    lenses: Floats,
    xy: Floats,
    weights: Floats,
    limits: tuple[float, float, float],
    start: int,
    stop: int,
    xyz: Floats,
    inliers: Bools,
    errors: Floats,
) -> None:
    """Triangulate samples `start` to `stop` of `xy` (cameras × samples × 2) into the last three arrays.

    `limits`: the least weight that counts, the inlier threshold, and a wider one for when no two views meet the first.
    """
    min_weight, strict, lenient = limits
    views = np.empty((len(lenses), COLUMNS))
    for i in range(start, stop):
        n = _load_views(lenses, xy, weights, i, min_weight, views)
        threshold = strict
        x, y, z = _fit_point(views, n, threshold, HUBER_FRACTION * strict)
        if math.isnan(x) and lenient > strict:
            threshold = lenient
            x, y, z = _fit_point(views, n, threshold, HUBER_FRACTION * strict)
        xyz[i, 0], xyz[i, 1], xyz[i, 2] = x, y, z
        for c in range(len(lenses)):
            inliers[c, i], errors[c, i] = False, math.nan
            if weights[c, i] >= min_weight and weights[c, i] > 0.0:
                u, v = project_point(lenses, c, x, y, z)
                errors[c, i] = math.sqrt((u - xy[c, i, 0]) ** 2 + (v - xy[c, i, 1]) ** 2)
        for a in range(0 if math.isnan(x) else n):
            inliers[int(views[a, CAMERA]), i] = views[a, RESIDUAL] < threshold
