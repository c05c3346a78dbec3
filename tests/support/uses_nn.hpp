#pragma once

// Everyday uses of torch::nn and torch::nn::functional, whether or not they suit a graph.

#include <torch/nn/functional.h>
#include <torch/nn/modules.h>
#include <torch/nn/utils.h>

#include <cstdint>
#include <tuple>
#include <utility>
#include <vector>

#include "support/uses.hpp"

namespace test::everyday {

namespace nn = torch::nn;
namespace F = torch::nn::functional;
namespace rnn = torch::nn::utils::rnn;

template <class Module>
Module in_eval(Module module) {
  module->eval();
  return module;
}

inline Tensor unpooled(nn::MaxUnpool2d& unpool, const Tensor& x) {
  const auto [pooled, indices] = F::max_pool2d_with_indices(x, F::MaxPool2dFuncOptions(2));
  return unpool(pooled, indices);
}

inline Tensors clipped_gradients(nn::Linear& linear, const Tensor& x, bool by_norm) {
  const at::AutoGradMode training{true};
  linear->zero_grad();
  linear(x).square().sum().backward();
  if (by_norm) {
    nn::utils::clip_grad_norm_(linear->parameters(), 1.0);
  } else {
    nn::utils::clip_grad_value_(linear->parameters(), 1.0);
  }
  return {linear->weight.grad().clone(), linear->bias.grad().clone()};
}

inline Uses layer_uses() {
  // clang-format off
  return {
      USE_WITH("Linear and activations", (4, 6),
               nn::Sequential(nn::Linear(6, 8), nn::GELU(), nn::Linear(8, 8), nn::PReLU(), nn::GLU()),
               m->forward(x)),
      USE_WITH("Bilinear", (4, 6), nn::Bilinear(6, 6, 3), m(x, x.cos())),
      USE_WITH("RReLU", (4, 6), nn::RReLU(), m(x)),
      USE_WITH("Conv1d, dilated with the same padding", (2, 3, 9),
               nn::Conv1d(nn::Conv1dOptions(3, 4, 3).dilation(2).padding(torch::kSame)), m(x)),
      USE_WITH("Conv2d", (2, 3, 8, 8), nn::Conv2d(nn::Conv2dOptions(3, 4, 3).stride(2)), m(x)),
      USE_WITH("Conv2d, depthwise with circular padding", (2, 4, 6, 6),
               nn::Conv2d(nn::Conv2dOptions(4, 4, 3).groups(4).padding(1).padding_mode(torch::kCircular)),
               m(x)),
      USE_WITH("Conv3d", (1, 2, 4, 4, 4), nn::Conv3d(2, 3, 2), m(x)),
      USE_WITH("ConvTranspose2d", (2, 3, 4, 4),
               nn::ConvTranspose2d(nn::ConvTranspose2dOptions(3, 2, 3).stride(2)), m(x)),
      USE_WITH("BatchNorm1d in training", (8, 6), nn::BatchNorm1d(6), m(x)),
      USE_WITH("BatchNorm2d in training", (2, 3, 4, 4), nn::BatchNorm2d(3), m(x)),
      USE_WITH("BatchNorm2d in eval", (2, 3, 4, 4), in_eval(nn::BatchNorm2d(3)), m(x)),
      USE_WITH("InstanceNorm2d in training", (2, 3, 4, 4),
               nn::InstanceNorm2d(nn::InstanceNorm2dOptions(3).affine(true).track_running_stats(true)), m(x)),
      USE_WITH("InstanceNorm1d in eval", (2, 3, 8),
               in_eval(nn::InstanceNorm1d(nn::InstanceNorm1dOptions(3).track_running_stats(true))), m(x)),
      USE_WITH("LayerNorm", (4, 6), nn::LayerNorm(nn::LayerNormOptions({6})), m(x)),
      USE_WITH("GroupNorm", (2, 4, 3, 3), nn::GroupNorm(2, 4), m(x)),
      USE_WITH("LocalResponseNorm", (2, 4, 3, 3), nn::LocalResponseNorm(3), m(x)),
      USE_WITH("MaxPool2d", (2, 3, 6, 6), nn::MaxPool2d(2), m(x)),
      USE_WITH("AvgPool3d", (1, 2, 4, 4, 4), nn::AvgPool3d(2), m(x)),
      USE_WITH("AdaptiveAvgPool2d", (2, 3, 7, 7), nn::AdaptiveAvgPool2d(3), m(x)),
      USE_WITH("AdaptiveMaxPool1d", (2, 3, 7), nn::AdaptiveMaxPool1d(3), m(x)),
      USE_WITH("LPPool2d", (2, 3, 6, 6), nn::LPPool2d(nn::LPPool2dOptions(2, 2)), m(x)),
      USE_WITH("FractionalMaxPool2d", (2, 3, 8, 8),
               nn::FractionalMaxPool2d(nn::FractionalMaxPool2dOptions(2).output_size(5)), m(x)),
      USE_WITH("MaxUnpool2d", (2, 3, 6, 6), nn::MaxUnpool2d(2), unpooled(m, x)),
      USE_WITH("Dropout", (4, 6), nn::Dropout(0.3), m(x)),
      USE_WITH("Dropout2d", (2, 6, 3, 3), nn::Dropout2d(0.3), m(x)),
      USE_WITH("AlphaDropout", (4, 6), nn::AlphaDropout(0.3), m(x)),
      USE_WITH("clip_grad_norm_", (4, 6), nn::Linear(6, 3), clipped_gradients(m, x, true)),
      USE_WITH("clip_grad_value_", (4, 6), nn::Linear(6, 3), clipped_gradients(m, x, false)),
  };
  // clang-format on
}

inline Tensor causal_mask(const Tensor& x) {
  return nn::TransformerImpl::generate_square_subsequent_mask(x.size(0)).to(x.device());
}

/// For two sequences of at most five steps.
inline Tensor padding_mask(const Tensor& x) {
  return (at::arange(5) >= torch::tensor({5, 3}).unsqueeze(1)).to(x.device());
}

inline Tensors lstm_results(const std::tuple<Tensor, std::tuple<Tensor, Tensor>>& results) {
  const auto& [output, state] = results;
  return {output, std::get<0>(state), std::get<1>(state)};
}

template <class Module>
Tensor through_packed(Module& module, const Tensor& x, const Tensor& lengths, bool sorted) {
  const auto packed = rnn::pack_padded_sequence(x, lengths, /*batch_first=*/false, sorted);
  const rnn::PackedSequence output = std::get<0>(module->forward_with_packed_input(packed));
  return std::get<0>(rnn::pad_packed_sequence(output));
}

inline Uses sequence_uses() {
  // clang-format off
  return {
      USE_WITH("Transformer with a causal mask", (5, 2, 8),
               nn::Transformer(nn::TransformerOptions(8, 2, 1, 1).dim_feedforward(16)),
               m->forward(x, x.cos(), Tensor{}, causal_mask(x))),
      USE_WITH("TransformerEncoderLayer in eval with a padding mask", (5, 2, 8),
               in_eval(nn::TransformerEncoderLayer(nn::TransformerEncoderLayerOptions(8, 2).dim_feedforward(16))),
               m->forward(x, Tensor{}, padding_mask(x))),
      USE_WITH("MultiheadAttention to itself", (5, 2, 8), nn::MultiheadAttention(8, 2), m->forward(x, x, x)),
      USE_WITH("MultiheadAttention to another sequence", (5, 2, 8), nn::MultiheadAttention(8, 2),
               m->forward(x, x.cos(), x.sin())),
      USE_OF("scaled_dot_product_attention", (2, 2, 5, 8),
             at::scaled_dot_product_attention(x, x.cos(), x.sin(), {}, 0.0, /*is_causal=*/true)),
      USE_WITH("RNN", (5, 3, 4), nn::RNN(4, 6), m->forward(x)),
      USE_WITH("LSTM", (5, 3, 4), nn::LSTM(4, 6), lstm_results(m->forward(x))),
      USE_WITH("LSTM of two layers with dropout", (5, 3, 4),
               nn::LSTM(nn::LSTMOptions(4, 6).num_layers(2).dropout(0.3)), lstm_results(m->forward(x))),
      USE_WITH("GRU, bidirectional", (3, 5, 4),
               nn::GRU(nn::GRUOptions(4, 6).bidirectional(true).batch_first(true)), m->forward(x)),
      USE_WITH("LSTM, packed with sorted lengths", (5, 3, 4), nn::LSTM(4, 6),
               through_packed(m, x, torch::tensor({5, 3, 2}), true)),
      USE_WITH("GRU, packed with unsorted lengths", (5, 3, 4), nn::GRU(4, 6),
               through_packed(m, x, torch::tensor({2, 5, 3}), false)),
      USE_WITH("LSTMCell", (3, 4), nn::LSTMCell(4, 6), m->forward(x)),
      USE_WITH("GRUCell", (3, 4), nn::GRUCell(4, 6), m->forward(x)),
      USE_OF("pad_sequence", (6, 4), rnn::pad_sequence(x.split_with_sizes({3, 1, 2}))),
      USE_WITH("Embedding with padding_idx", (3, 5),
               nn::Embedding(nn::EmbeddingOptions(10, 4).padding_idx(0)), m(ids(x, 10))),
      USE_WITH("Embedding with max_norm", (3, 5),
               nn::Embedding(nn::EmbeddingOptions(20, 4).max_norm(1.0)), m(ids(x, 20))),
      USE_WITH("EmbeddingBag", (3, 5), nn::EmbeddingBag(10, 4), m->forward(ids(x, 10))),
      USE_WITH("EmbeddingBag with offsets and weights", (9),
               nn::EmbeddingBag(nn::EmbeddingBagOptions(10, 4).mode(torch::kSum)),
               m->forward(ids(x, 10), torch::tensor({0, 2, 6}, x.device()), x)),
  };
  // clang-format on
}

inline Tensor signs(const Tensor& x) { return (ids(x, 2) * 2 - 1).to(at::kFloat); }

inline nn::AdaptiveLogSoftmaxWithLoss adaptive_softmax() {
  return nn::AdaptiveLogSoftmaxWithLoss(
      nn::AdaptiveLogSoftmaxWithLossOptions(8, 8, {3, 5}).div_value(2.0));
}

inline Uses loss_uses() {
  // clang-format off
  return {
      USE_WITH("MSELoss", (2, 4, 6), nn::MSELoss(), m(x[0], x[1])),
      USE_WITH("L1Loss", (2, 4, 6), nn::L1Loss(), m(x[0], x[1])),
      USE_WITH("SmoothL1Loss", (2, 4, 6), nn::SmoothL1Loss(), m(x[0], x[1])),
      USE_WITH("HuberLoss", (2, 4, 6), nn::HuberLoss(), m(x[0], x[1])),
      USE_WITH("CrossEntropyLoss with ignore_index", (8, 5),
               nn::CrossEntropyLoss(nn::CrossEntropyLossOptions().ignore_index(0)), m(x, labels(x))),
      USE_WITH("CrossEntropyLoss with weights and label smoothing", (8, 5),
               nn::CrossEntropyLoss(nn::CrossEntropyLossOptions().weight(at::linspace(1, 2, 5, device)).label_smoothing(0.1)),
               m(x, labels(x))),
      USE_WITH("CrossEntropyLoss of probabilities", (2, 8, 5), nn::CrossEntropyLoss(), m(x[0], x[1].softmax(1))),
      USE_WITH("NLLLoss of pixels", (2, 3, 4, 4), nn::NLLLoss(), m(x.log_softmax(1), labels(x))),
      USE_WITH("BCELoss", (4, 6), nn::BCELoss(), m(x.sigmoid(), ids(x, 2).to(at::kFloat))),
      USE_WITH("BCEWithLogitsLoss with pos_weight", (4, 6),
               nn::BCEWithLogitsLoss(nn::BCEWithLogitsLossOptions().pos_weight(at::linspace(1, 2, 6, device))),
               m(x, ids(x, 2).to(at::kFloat))),
      USE_WITH("KLDivLoss", (2, 4, 6), nn::KLDivLoss(nn::KLDivLossOptions().reduction(torch::kBatchMean)),
               m(x[0].log_softmax(1), x[1].softmax(1))),
      USE_WITH("PoissonNLLLoss", (4, 6), nn::PoissonNLLLoss(nn::PoissonNLLLossOptions().full(true)),
               m(x, ids(x, 5).to(at::kFloat))),
      USE_WITH("HingeEmbeddingLoss", (4, 6), nn::HingeEmbeddingLoss(), m(x, signs(x))),
      USE_WITH("CosineEmbeddingLoss", (2, 4, 6), nn::CosineEmbeddingLoss(),
               m(x[0], x[1], signs(x[0].select(1, 0)))),
      USE_WITH("MarginRankingLoss", (3, 8), nn::MarginRankingLoss(), m(x[0], x[1], signs(x[2]))),
      USE_WITH("TripletMarginLoss", (3, 4, 6), nn::TripletMarginLoss(), m(x[0], x[1], x[2])),
      USE_WITH("SoftMarginLoss", (4, 6), nn::SoftMarginLoss(), m(x, signs(x))),
      USE_WITH("MultiMarginLoss", (8, 5), nn::MultiMarginLoss(), m(x, labels(x))),
      USE_WITH("MultiLabelMarginLoss", (2, 4), nn::MultiLabelMarginLoss(),
               m(x, torch::tensor({{3, 0, -1, 0}, {1, -1, 0, 0}}, x.device()))),
      USE_WITH("MultiLabelSoftMarginLoss", (4, 6), nn::MultiLabelSoftMarginLoss(),
               m(x, ids(x, 2).to(at::kFloat))),
      USE_WITH("CTCLoss", (8, 2, 5), nn::CTCLoss(),
               m(x.log_softmax(2), ids(x[0].narrow(1, 0, 3), 4) + 1, torch::tensor({8, 7}), torch::tensor({3, 2}))),
      USE_WITH("AdaptiveLogSoftmaxWithLoss", (12, 8), adaptive_softmax(), m(x, labels(x)).output),
      USE_WITH("AdaptiveLogSoftmaxWithLoss::log_prob", (12, 8), adaptive_softmax(), m->log_prob(x)),
  };
  // clang-format on
}

inline F::InterpolateFuncOptions resize_to(std::vector<std::int64_t> size) {
  return F::InterpolateFuncOptions().size(std::move(size));
}

inline Tensor rotated(const Tensor& x) {
  const Tensor theta = torch::tensor({{{0.8, -0.6, 0.1}, {0.6, 0.8, 0.0}}}, x.options());
  return F::grid_sample(x, F::affine_grid(theta, x.sizes()),
                        F::GridSampleFuncOptions().align_corners(false));
}

inline Uses functional_uses() {
  // clang-format off
  return {
      USE_OF("interpolate, nearest", (1, 2, 4, 4), F::interpolate(x, resize_to({8, 8}).mode(torch::kNearest))),
      USE_OF("interpolate, bilinear", (1, 2, 4, 4),
             F::interpolate(x, resize_to({7, 5}).mode(torch::kBilinear).align_corners(true))),
      USE_OF("interpolate, bicubic with antialias", (1, 2, 8, 8),
             F::interpolate(x, resize_to({3, 5}).mode(torch::kBicubic).align_corners(false).antialias(true))),
      USE_OF("grid_sample", (2, 4, 4, 2),
             F::grid_sample(x, x.tanh(), F::GridSampleFuncOptions().align_corners(true))),
      USE_OF("affine_grid", (2, 2, 3), F::affine_grid(x, {2, 1, 4, 4})),
      USE_OF("grid_sample with a constant rotation", (1, 2, 5, 5), rotated(x)),
      USE_OF("pad, constant", (2, 3, 4), F::pad(x, F::PadFuncOptions({1, 2}).value(0.5))),
      USE_OF("pad, reflect", (1, 2, 4, 4), F::pad(x, F::PadFuncOptions({1, 2, 2, 1}).mode(torch::kReflect))),
      USE_OF("pad, replicate", (2, 3, 4), F::pad(x, F::PadFuncOptions({1, 2}).mode(torch::kReplicate))),
      USE_OF("one_hot", (4, 6), F::one_hot(labels(x), 6) * x),
      USE_OF("one_hot that counts the classes", (4, 6), F::one_hot(labels(x))),
      USE_OF("gumbel_softmax", (4, 6), F::gumbel_softmax(x, F::GumbelSoftmaxFuncOptions().hard(true))),
      USE_OF("normalize", (4, 6), F::normalize(x)),
      USE_OF("unfold", (1, 2, 5, 5), F::unfold(x, F::UnfoldFuncOptions(2))),
      USE_OF("fold", (1, 8, 9), F::fold(x, F::FoldFuncOptions({4, 4}, {2, 2}))),
      USE_OF("pixel_shuffle", (1, 8, 3, 3), F::pixel_shuffle(x, F::PixelShuffleFuncOptions(2))),
      USE_OF("cosine_similarity", (2, 4, 6), F::cosine_similarity(x[0], x[1])),
      USE_OF("pdist and cdist", (5, 3), F::pdist(x), at::cdist(x, x.cos())),
      USE_OF("conv2d with a constant filter", (2, 1, 6, 6),
             F::conv2d(x, torch::tensor({1, 0, -1, 2, 0, -2, 1, 0, -1}, x.options()).view({1, 1, 3, 3}))),
  };
  // clang-format on
}

}  // namespace test::everyday
