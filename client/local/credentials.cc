#include "client/local/credentials.h"

#include <absl/strings/escaping.h>
#include <absl/strings/str_cat.h>
#include <openssl/ec.h>
#include <openssl/pem.h>
#include <openssl/rand.h>
#include <openssl/x509v3.h>
#include <sys/stat.h>

#include <memory>

#include "common/system/files.h"
#include "common/system/status_macros.h"

namespace dsv::client {
namespace {

constexpr mode_t kOwnerOnly = 0600;

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

absl::Status Failure() { return absl::InternalError("OpenSSL could not make credentials"); }

absl::StatusOr<std::string> NewToken() {
  std::string bytes(32, '\0');
  if (RAND_bytes(reinterpret_cast<unsigned char*>(bytes.data()), std::ssize(bytes)) != 1) {
    return Failure();
  }
  return absl::BytesToHexString(bytes);
}

std::string TextOf(BIO& memory) {
  char* data = nullptr;
  const auto size = BIO_get_mem_data(&memory, &data);
  return {data, static_cast<size_t>(size)};
}

bool Certify(X509& certificate, EVP_PKEY& key, const std::string& host) {
  constexpr int kDaySeconds = 86'400;  // A margin, since the nodes' clocks may differ.
  constexpr int kYearSeconds = 365 * kDaySeconds;
  const std::string names = absl::StrCat("IP:", host, ",IP:127.0.0.1,DNS:localhost");
  const Owned<X509_EXTENSION> extension(
      X509V3_EXT_conf_nid(nullptr, nullptr, NID_subject_alt_name, names.c_str()),
      X509_EXTENSION_free);
  X509_NAME* const name = X509_get_subject_name(&certificate);
  return extension && X509_set_version(&certificate, X509_VERSION_3) == 1 &&
         X509_gmtime_adj(X509_getm_notBefore(&certificate), -kDaySeconds) != nullptr &&
         X509_gmtime_adj(X509_getm_notAfter(&certificate), kYearSeconds) != nullptr &&
         ASN1_INTEGER_set(X509_get_serialNumber(&certificate), 1) == 1 &&
         X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC,
                                    reinterpret_cast<const unsigned char*>("dsv"), -1, -1,
                                    0) == 1 &&
         X509_set_issuer_name(&certificate, name) == 1 &&
         X509_add_ext(&certificate, extension.get(), -1) == 1 &&
         X509_set_pubkey(&certificate, &key) == 1 &&
         X509_sign(&certificate, &key, EVP_sha256()) > 0;
}

}  // namespace

absl::Status Credentials::Create(const std::string& host) const {
  const Owned<EVP_PKEY> pair(EVP_EC_gen("P-256"), EVP_PKEY_free);
  const Owned<X509> signed_key(X509_new(), X509_free);
  const Owned<BIO> key_text(BIO_new(BIO_s_mem()), BIO_free_all);
  const Owned<BIO> certificate_text(BIO_new(BIO_s_mem()), BIO_free_all);
  if (!pair || !signed_key || !Certify(*signed_key, *pair, host) ||
      PEM_write_bio_X509(certificate_text.get(), signed_key.get()) != 1 ||
      PEM_write_bio_PrivateKey(key_text.get(), pair.get(), nullptr, nullptr, 0, nullptr, nullptr) !=
          1) {
    return Failure();
  }
  DSV_ASSIGN_OR_RETURN(const std::string submitter, NewToken());
  DSV_ASSIGN_OR_RETURN(const std::string worker, NewToken());

  std::error_code ignored;
  std::filesystem::remove_all(folder, ignored);
  if (mkdir(folder.c_str(), S_IRWXU) != 0) return FileError("create the folder", folder);
  for (const auto& [file, text] :
       {std::pair(certificate(), TextOf(*certificate_text)), std::pair(key(), TextOf(*key_text)),
        std::pair(tokens(), absl::StrCat("submitter ", submitter, "\nworker ", worker, "\n")),
        std::pair(submitter_token(), submitter + "\n"), std::pair(worker_token(), worker + "\n")}) {
    DSV_RETURN_IF_ERROR(WriteFileAtomically(file, text, kOwnerOnly));
  }
  return absl::OkStatus();
}

}  // namespace dsv::client
