#include "common/rpc/channel.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/support/client_interceptor.h>

#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "common/rpc/tokens.h"
#include "common/system/status_macros.h"

namespace dsv::rpc {
namespace {

namespace hooks = grpc::experimental;

// Adds the token to each call. gRPC's own call credentials need TLS, even on loopback.
class TokenInterceptor : public hooks::Interceptor {
 public:
  explicit TokenInterceptor(const std::string& token) : header_("Bearer " + token) {}

  void Intercept(hooks::InterceptorBatchMethods* batch) override {
    if (batch->QueryInterceptionHookPoint(
            hooks::InterceptionHookPoints::PRE_SEND_INITIAL_METADATA)) {
      batch->GetSendInitialMetadata()->emplace("authorization", header_);
    }
    batch->Proceed();
  }

 private:
  std::string header_;
};

class TokenInterceptorFactory : public hooks::ClientInterceptorFactoryInterface {
 public:
  explicit TokenInterceptorFactory(std::string token) : token_(std::move(token)) {}

  hooks::Interceptor* CreateClientInterceptor(hooks::ClientRpcInfo* /*call*/) override {
    return new TokenInterceptor(token_);
  }

 private:
  std::string token_;
};

absl::StatusOr<std::string> ChooseToken(const ChannelOptions& options) {
  absl::StatusOr<std::string> token =
      options.token_file.empty() ? options.token : ReadCredentialFile(options.token_file);
  if (!token.ok()) return token;
  absl::StripAsciiWhitespace(&*token);
  if (!IsWellFormedToken(*token)) {
    return Invalid("a token is one word of printable ASCII, without its role");
  }
  return token;
}

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> ChooseCredentials(
    const ChannelOptions& options, bool loopback) {
  if (options.tls_cert.empty() != options.tls_key.empty()) {
    return Invalid("--tls-cert and --tls-key go together");
  }
  if (options.tls_ca.empty() && options.tls_cert.empty() && (loopback || options.insecure)) {
    return grpc::InsecureChannelCredentials();
  }
  grpc::SslCredentialsOptions tls;
  for (const auto& [path, pem] : {std::pair{&options.tls_ca, &tls.pem_root_certs},
                                  std::pair{&options.tls_cert, &tls.pem_cert_chain},
                                  std::pair{&options.tls_key, &tls.pem_private_key}}) {
    DSV_ASSIGN_OR_RETURN(*pem, ReadCredentialFile(*path));
  }
  return grpc::SslCredentials(tls);
}

}  // namespace

std::vector<ChannelOptions> SplitByAddress(const ChannelOptions& options) {
  std::vector<ChannelOptions> each;
  for (const absl::string_view address : absl::StrSplit(options.address, ',')) {
    each.emplace_back(options).address = std::string(absl::StripAsciiWhitespace(address));
  }
  return each;
}

absl::StatusOr<std::shared_ptr<grpc::Channel>> OpenChannel(const ChannelOptions& options) {
  DSV_ASSIGN_OR_RETURN(const Endpoint endpoint, ParseEndpoint(options.address));
  DSV_ASSIGN_OR_RETURN(const std::string token, ChooseToken(options));
  DSV_ASSIGN_OR_RETURN(const auto credentials,
                       ChooseCredentials(options, IsLoopback(endpoint.host)));

  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS,
                   options.impatient ? kImpatientMilliseconds : kKeepaliveMilliseconds);
  if (options.impatient) {
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kImpatientMilliseconds);
    // Despite its name, this is how long connecting may take.
    arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, kImpatientMilliseconds / 2);
  }
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // Reconnect quickly, so that a worker finds a restarted coordinator before its lease expires.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  // Do not share connections between channels, so that a new channel never reuses a dead one.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  if (IsLoopback(endpoint.host)) arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);

  std::vector<std::unique_ptr<hooks::ClientInterceptorFactoryInterface>> interceptors;
  if (!token.empty()) interceptors.push_back(std::make_unique<TokenInterceptorFactory>(token));
  return hooks::CreateCustomChannelWithInterceptors(endpoint.ToString(), credentials, arguments,
                                                    std::move(interceptors));
}

}  // namespace dsv::rpc
