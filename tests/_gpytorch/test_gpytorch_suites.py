"""The test cases that GPyTorch ships for kernels, strategies and models."""

import unittest

import gpytorch
import torch
from gpytorch import variational
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.test.base_kernel_test_case import BaseKernelTestCase
from gpytorch.test.model_test_case import BaseModelTestCase, VariationalModelTestCase
from gpytorch.test.variational_test_case import VariationalTestCase
from helpers import Exact, Variational
from torch import nn

from gpytorch_dekl import DEKL, DEKLKernel, DEKLVariationalStrategy, MLPEnsemble


class AnyWidth(nn.Module):
    """The suite compares separately built kernels, on inputs of up to ten columns."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.learners = MLPEnsemble(10)

    def forward(self, x):
        return self.learners(nn.functional.pad(x, (0, 10 - x.size(-1))))


class TestKernel(unittest.TestCase, BaseKernelTestCase):
    # There are no lengthscales.
    test_no_batch_kernel_double_batch_x_ard = test_smoke_double_batch_kernel_double_batch_x_ard = None

    def create_kernel_no_ard(self, **kwargs):
        return DEKLKernel(AnyWidth(), **kwargs)


class TestStrategy(VariationalTestCase, unittest.TestCase):
    batch_shape = torch.Size()
    cuda = torch.cuda.is_available()
    distribution_cls = variational.CholeskyVariationalDistribution
    mll_cls = gpytorch.mlls.VariationalELBO
    strategy_cls = DEKLVariationalStrategy
    weight_prior = "identity"
    # These four assert an ExactGP over inducing points.
    test_fantasy_call = test_fantasy_call_batch_inducing = None
    test_fantasy_call_batch_data = test_fantasy_call_batch_model = None

    def _make_model_and_likelihood(self, batch_shape=(), inducing_batch_shape=(), constant_mean=True, **_):
        kernel = DEKLKernel(MLPEnsemble(2, batch_shape=inducing_batch_shape))
        model = Variational(
            kernel, 5, family=self.distribution_cls, batch_shape=batch_shape, weight_prior=self.weight_prior
        )
        if not constant_mean:
            model.mean_module = gpytorch.means.ZeroMean()
        return model, GaussianLikelihood()


class TestOptimalPrior(TestStrategy):
    weight_prior = "optimal"


class TestMeanField(TestStrategy):
    distribution_cls = variational.MeanFieldVariationalDistribution


class TestNatural(TestStrategy):
    distribution_cls = variational.NaturalVariationalDistribution


class TestDelta(TestStrategy):
    distribution_cls = variational.DeltaVariationalDistribution


class RegressionData:
    def create_test_data(self):
        return self.create_batch_test_data(())

    def create_likelihood_and_labels(self):
        return self.create_batch_likelihood_and_labels(())

    def create_batch_test_data(self, batch_shape=(3,)):
        return torch.randn(*batch_shape, 50, 2)

    def create_batch_likelihood_and_labels(self, batch_shape=(3,)):
        return GaussianLikelihood(batch_shape=torch.Size(batch_shape)), torch.randn(*batch_shape, 50)


class TestDEKL(RegressionData, VariationalModelTestCase, unittest.TestCase):
    def create_model(self, train_x, train_y, likelihood):
        return DEKL(MLPEnsemble(2, batch_shape=train_x.shape[:-2]))


class TestExactGP(RegressionData, BaseModelTestCase, unittest.TestCase):
    def create_model(self, train_x, train_y, likelihood):
        return Exact(train_x, train_y, likelihood, DEKLKernel(MLPEnsemble(2)))
