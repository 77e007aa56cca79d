"""Translates a distribution's pickled attributes to and from those that it has in PyTorch.

The parameters have the same names in both. They differ in what they derive from them: PyTorch
often keeps a second distribution to draw from.
"""

from __future__ import annotations

from typing import Any

import refflow as rf
from refflow import distributions as d
from refflow.distributions.categories import Chances, Weighted
from refflow.distributions.distribution import Builtin
from refflow.distributions.multivariate import solve_lower

State = dict[str, Any]

_ONLY_IN_PYTORCH = [
    "_batch_dims", "_beta", "_binomial", "_categorical", "_chi2", "_component_distribution",
    "_concentration", "_dirichlet", "_dist_chi2", "_event_ndims", "_gamma1", "_gamma2", "_loc",
    "_mixture_distribution", "_num_component", "_param", "_proposal_r", "_unbroadcasted_cov_diag",
    "_unbroadcasted_cov_factor", "concentration_reciprocal",
]  # fmt: skip


def torch_attributes(x: Builtin) -> State:
    """What PyTorch's class needs besides the attributes that the distribution has here."""
    match x:
        case d.OneHotCategorical() | d.Multinomial() | d.relaxed.ExpRelaxedCategorical():
            inner = d.Categorical(**{x._given: x._param}, validate_args=False)
            if isinstance(x, d.Multinomial):
                counts = d.Binomial(x.total_count, x.probs, validate_args=False)
                return {"_categorical": inner, "_binomial": counts}
            return {"_categorical": inner}
        case Chances():
            return {"_param": x._param}
        case d.Beta():
            both = rf.stack([x.concentration1, x.concentration0], -1)
            return {"_dirichlet": d.Dirichlet(both, False)}
        case d.Weibull():
            return {"concentration_reciprocal": 1 / x.concentration}
        case d.FisherSnedecor():
            first, second = (d.Gamma(df / 2, df, False) for df in (x.df1, x.df2))
            return {"_gamma1": first, "_gamma2": second}
        case d.StudentT():
            return {"_chi2": d.Chi2(x.df, False)}
        case d.LowRankMultivariateNormal():
            return {"_unbroadcasted_cov_factor": x._factor, "_unbroadcasted_cov_diag": x._diagonal}
        case d.LKJCholesky():
            half_rows = x.concentration.new_tensor([0, *range(x.dim - 1)]) / 2
            rest = x.concentration.unsqueeze(-1) + (x.dim - 2) / 2 - half_rows
            return {"_beta": d.Beta(2 * half_rows + 0.5, rest, False)}
        case d.Wishart():
            diagonal = d.Chi2(x.df.unsqueeze(-1) - x.df.new_tensor(range(x._order)), False)
            dims = [-1 - each for each in range(len(x.batch_shape))]
            return {"_dist_chi2": diagonal, "_batch_dims": dims}
        case d.MixtureSameFamily():
            return {
                "_mixture_distribution": x.mixture_distribution,
                "_component_distribution": x.component_distribution,
                "_num_component": x.mixture_distribution.param_shape[-1],
                "_event_ndims": len(x.event_shape),
            }
    return {}


def _own_attributes(x: Builtin, state: State) -> State:
    """What the class needs here besides the attributes that PyTorch pickled."""
    match x:
        case Chances():
            own = vars(state["_categorical"]) if "_categorical" in state else state
            is_logits = "logits" in own and own.get("_param") is own["logits"]
            given = own.get("_given", "logits" if is_logits or "probs" not in own else "probs")
            found = {"_given": given, given: own[given]}
            return found | ({"_num_events": own["_num_events"]} if isinstance(x, Weighted) else {})
        case d.Beta():
            first, second = state["_dirichlet"].concentration.unbind(-1)
            return {"concentration1": first, "concentration0": second}
        case d.InverseGamma():
            return {name: getattr(state["base_dist"], name) for name in ("concentration", "rate")}
        case d.Gumbel():  # PyTorch pickles the inverse of a transform without that transform
            return {"transforms": d.Gumbel(state["loc"], state["scale"], False).transforms}
        case d.LowRankMultivariateNormal():
            factor, diagonal = state["_unbroadcasted_cov_factor"], state["_unbroadcasted_cov_diag"]
            correction = solve_lower(state["_capacitance_tril"], factor.mT / diagonal.unsqueeze(-2))
            return {"_factor": factor, "_diagonal": diagonal, "_correction": correction}
        case d.Wishart():
            return {"_order": state["_event_shape"][-1]}
        case d.MixtureSameFamily():
            return {
                "mixture_distribution": state["_mixture_distribution"],
                "component_distribution": state["_component_distribution"],
                "_component_dim": -1 - state["_event_ndims"],
            }
    return {}


def restore(x: Builtin, state: State) -> None:
    """Gives a blank distribution the state that either library pickled."""
    kept = vars(x)
    kept.update({name: value for name, value in state.items() if name not in _ONLY_IN_PYTORCH})
    if "_batched" not in state:
        kept.update(_own_attributes(x, state))
        ours = (kind for kind in type(x).__mro__ if kind.__module__.startswith(f"{__package__}."))
        tables = [vars(kind).get("arg_constraints") for kind in ours]
        names = [name for table in tables if isinstance(table, dict) for name in table]
        names += x.arg_constraints
        names += ["base_dist", "component_distribution"]
        x._batched = tuple(name for name in kept if name in names)
