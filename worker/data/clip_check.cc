#include "worker/data/clip_check.h"

#include <ATen/ATen.h>
#include <openssl/evp.h>

#include <algorithm>
#include <array>
#include <memory>
#include <string>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "worker/io/errors.h"

namespace dsv::trainer {
namespace {

constexpr size_t kDigestDigits = 24;
constexpr char kThumbnail[] = "thumbnail";

// python/dsv/prepare/folder.py computes the same digest. Every tensor that it covers is float16.
std::string DigestOf(const SafetensorsFile& file) {
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> digest(EVP_MD_CTX_new(),
                                                                       EVP_MD_CTX_free);
  EVP_DigestInit(digest.get(), EVP_sha256());
  for (const auto& [name, entry] : file.entries()) {
    if (name == kThumbnail) continue;
    const std::string label =
        absl::StrCat(name, entry.dtype == at::kHalf ? " float16 (" : " other (",
                     absl::StrJoin(entry.shape, ", "), entry.shape.size() == 1 ? ",)" : ")");
    const at::Tensor tensor = file.Read(name);
    EVP_DigestUpdate(digest.get(), label.data(), label.size());
    EVP_DigestUpdate(digest.get(), tensor.const_data_ptr(), tensor.nbytes());
  }
  std::array<unsigned char, EVP_MAX_MD_SIZE> hash{};
  EVP_DigestFinal(digest.get(), hash.data(), nullptr);
  return absl::BytesToHexString({reinterpret_cast<const char*>(hash.data()), kDigestDigits / 2});
}

// In version 1 of the prepared format, files are named after their source video, not their digest.
// Such files have no thumbnail.
bool IsNamedByContent(const SafetensorsFile& file) {
  const auto version = file.metadata().find("dsv_format_version");
  return file.entries().contains(kThumbnail) ||
         (version != file.metadata().end() && version->second != "1");
}

// Detects the zeros that a file system crash leaves, for files that have no digest to check.
bool HasZeroedTensor(const SafetensorsFile& file) {
  return std::ranges::any_of(std::array{"video", "text"}, [&](const char* name) {
    return file.entries().contains(name) && !file.Read(name).any().item<bool>();
  });
}

}  // namespace

void CheckClipContent(const SafetensorsFile& file) {
  const std::string name = file.path().filename().string();
  if (name.find_first_not_of("0123456789abcdef") != kDigestDigits || name[kDigestDigits] != '-') {
    return;
  }
  if (IsNamedByContent(file) ? name.starts_with(DigestOf(file)) : !HasZeroedTensor(file)) return;
  throw JobError(absl::StrCat(file.path().string(),
                              " is damaged; repeat the `dsv prepare` or `dsv train` command that "
                              "made it, which writes it again"));
}

}  // namespace dsv::trainer
