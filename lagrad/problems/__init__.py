"""What is minimised: oracles, flat parameters, data, hard instances."""

from lagrad.problems.base import Constants, Problem
from lagrad.problems.convex import hinge, least_squares, logistic
from lagrad.problems.derived import coreset, federated, mislabelled, rotated, split
from lagrad.problems.echo import echo
from lagrad.problems.files import read_table
from lagrad.problems.function import Function
from lagrad.problems.hard import coin, max_chain, pair_chain
from lagrad.problems.masked import Masked
from lagrad.problems.networks import cifar10, classifier, digits, mlp, mnist
from lagrad.problems.parts import Auxiliary, Sharded
from lagrad.problems.sample import Sample
from lagrad.problems.similarity import hessian_similarity
from lagrad.problems.spectrum import spectrum
from lagrad.problems.supervised import Supervised
from lagrad.problems.toy import toy

BUILTIN = (
    mnist,
    cifar10,
    classifier,
    digits,
    mlp,
    echo,
    spectrum,
    toy,
    max_chain,
    pair_chain,
    coin,
    logistic,
    hinge,
    least_squares,
)

__all__ = [
    "Auxiliary",
    "Constants",
    "Function",
    "Masked",
    "Problem",
    "Sample",
    "Sharded",
    "Supervised",
    "cifar10",
    "classifier",
    "coin",
    "coreset",
    "digits",
    "echo",
    "federated",
    "hessian_similarity",
    "hinge",
    "least_squares",
    "logistic",
    "max_chain",
    "mislabelled",
    "mlp",
    "mnist",
    "pair_chain",
    "read_table",
    "rotated",
    "spectrum",
    "split",
    "toy",
]
