#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <thread>

#include <fmt/core.h>

#include <headrace/credentials.hpp>

#include "base/descriptor.hpp"
#include "base/url.hpp"
#include "storage/remote/endpoint.hpp"
#include "storage/remote/reply.hpp"
#include "storage/remote/variables.hpp"
#include "support/test.hpp"

namespace headrace {
namespace {

namespace remote = storage::remote;

TEST(Url, OnlyTheKnownSchemesAreUrls) {
  for (const char* path : {"s3://b/k", "HTTP://h", "https:/h/a", "hf://o/n"})
    EXPECT_TRUE(base::is_url(path));
  for (const char* path : {"", "s3", "./s3://b", "s3:b", "ftp://h", "httpss://h", "/a:/b"}) {
    EXPECT_FALSE(base::is_url(path)) << path;
  }
}

TEST(Url, LosesItsSecretsAndNothingElse) {
  EXPECT_EQ(base::without_secrets("https://me:p@ss@h:8/a@b?sig=x#y"), "https://h:8/a@b");
  EXPECT_EQ(base::without_secrets("https://me:pa/ss@h/a"), "https://h/a");
  EXPECT_EQ(base::without_secrets("http://[::1]:8/a@b"), "http://[::1]:8/a@b");
  EXPECT_EQ(base::without_secrets("s3://b/what?#"), "s3://b/what?#");
  EXPECT_EQ(base::without_secrets("a@b?c"), "a@b?c");
  EXPECT_EQ(base::without_secrets(" https://me:x@h/a?sig=x"), " https://h/a");
  EXPECT_EQ(base::without_secrets("/home/https:/h/a?sig=x"), "/home/https:/h/a");
}

TEST(Url, LosesItsSecretsThoughItsSchemeIsMisspelt) {
  for (const std::string start :
       {"htps://", "https//", "s3a:/", "https:\\\\", "://", "https:///"}) {
    EXPECT_EQ(base::without_secrets(start + "me:p@ss@h/a?x=https://i"), start + "h/a");
    EXPECT_EQ(base::without_secrets(start + "me:pa/ss@h/a?x"), start + "h/a");
    EXPECT_EQ(base::without_secrets(start + "me:123/ss@h/a?x=@"), start + "h/a");
    EXPECT_EQ(base::without_secrets("/home/" + start + "token@h/a"), "/home/" + start + "h/a");
  }
  EXPECT_EQ(base::without_secrets("me:x@h/a?x"), "me:***@h/a");
  EXPECT_EQ(base::without_secrets("h/a?X-Amz-Signature=x"), "h/a");
}

TEST(Url, LocalPathsAreShownWhole) {
  for (const char* path : {"a//b@c/d?e#f", "/a/model.npy?download=true", "run-10:30/a@b", "key?"}) {
    EXPECT_EQ(base::without_secrets(path), path);
  }
}

TEST(Url, AnOriginIsSchemeHostAndPort) {
  const auto origin = [](const char* text) { return base::parse_url(text).value().origin(); };
  EXPECT_EQ(origin("https://me@H:443/a"), origin("https://h?b"));
  for (const char* other : {"http://h", "https://h:8443", "https://h@i", "https://h.i"}) {
    EXPECT_NE(origin(other), origin("https://h")) << other;
  }
}

/// An endpoint that sees no settings of this machine's. Making one sends nothing.
remote::Endpoint endpoint_of(const char* url, remote::Overrides::Values variables) {
  for (const char* name :
       {"AWS_PROFILE", "AWS_DEFAULT_PROFILE", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3",
        "AWS_USE_FIPS_ENDPOINT", "AWS_USE_DUALSTACK_ENDPOINT", "HF_ENDPOINT",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN", "HEADRACE_BEARER_TOKEN"}) {
    variables.try_emplace(name, "");
  }
  variables.try_emplace("AWS_CONFIG_FILE", "/dev/null");
  variables.try_emplace("AWS_SHARED_CREDENTIALS_FILE", "/dev/null");
  const remote::Overrides overrides{variables};
  return remote::Endpoint{base::parse_url(url).value()};
}

// The addresses in these two tests are those that botocore's rules give.
TEST(S3, EachPartitionHasItsOwnDomain) {
  for (const auto& [region, domain] : {std::pair{"eu-west-1", "amazonaws.com"},
                                       {"us-gov-west-1", "amazonaws.com"},
                                       {"cn-north-1", "amazonaws.com.cn"},
                                       {"eusc-de-east-1", "amazonaws.eu"},
                                       {"us-iso-east-1", "c2s.ic.gov"},
                                       {"us-isob-east-1", "sc2s.sgov.gov"},
                                       {"eu-isoe-west-1", "cloud.adc-e.uk"},
                                       {"us-isof-south-1", "csp.hci.ic.gov"}}) {
    EXPECT_EQ(endpoint_of("s3://models/k=1", {{"AWS_REGION", region}}).address(),
              fmt::format("https://models.s3.{}.{}/k%3D1", region, domain));
  }
}

TEST(S3, TheBucketsNameAndTheSettingsChooseTheHost) {
  const auto address = [](const char* url, remote::Overrides::Values variables) {
    variables["AWS_REGION"] = "us-east-1";
    return endpoint_of(url, std::move(variables)).address();
  };
  EXPECT_EQ(address("s3://a.b/k", {}), "https://s3.us-east-1.amazonaws.com/a.b/k");
  EXPECT_EQ(address("s3://abc/k", {{"s3.addressing_style", "path"}}),
            "https://s3.us-east-1.amazonaws.com/abc/k");
  EXPECT_EQ(address("s3://abc/k",
                    {{"AWS_USE_FIPS_ENDPOINT", "True"}, {"AWS_USE_DUALSTACK_ENDPOINT", "true"}}),
            "https://abc.s3-fips.dualstack.us-east-1.amazonaws.com/k");
  EXPECT_EQ(address("s3://abc/k", {{"AWS_ENDPOINT_URL", "http://localhost"},
                                   {"AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "true"}}),
            "https://abc.s3.us-east-1.amazonaws.com/k");
}

TEST(S3, AProvidersKeySignsUntilItIsRefusedAndYieldsToTheVariables) {
  const auto is_signed_by = [](const remote::Call& call, const std::string& id) {
    return call.headers.back().find("Credential=" + id + '/') != std::string::npos;
  };
  set_aws_credential_provider([calls = std::make_shared<int>()] {
    if (++*calls == 3) throw std::runtime_error{"the vault is shut"};
    return AwsCredentials{.key_id = fmt::format("key{}", *calls), .secret = "secret"};
  });
  const remote::Endpoint endpoint =
      endpoint_of("s3://abc/k", {{"AWS_ACCESS_KEY_ID", ""}, {"AWS_SECRET_ACCESS_KEY", ""}});
  const remote::Endpoint other = endpoint_of(
      "s3://abc/k", {{"AWS_ACCESS_KEY_ID", "own"}, {"AWS_SECRET_ACCESS_KEY", "secret"}});
  set_aws_credential_provider({});
  const auto next_call = [&] { return endpoint.call(endpoint.address(), {0, 1}); };
  const remote::Call first = next_call();
  EXPECT_TRUE(is_signed_by(first, "key1") && is_signed_by(next_call(), "key1"));
  EXPECT_TRUE(endpoint.replace_key(first.key) && endpoint.replace_key(first.key));
  EXPECT_TRUE(is_signed_by(next_call(), "key2"));
  EXPECT_FALSE(endpoint.replace_key(next_call().key));
  EXPECT_NE(endpoint.access_hint().find("the vault is shut"), std::string::npos);
  EXPECT_TRUE(is_signed_by(other.call(other.address(), {0, 1}), "own"));
}

TEST(Hub, ItsTokenGoesFromOneOfItsNamesToTheOtherAndNoFurther) {
  const auto has_token = [](const char* url, const char* redirect) {
    const remote::Call call = endpoint_of(url, {{"HF_TOKEN", "t"}}).call(redirect, {0, 1});
    return std::ranges::count(call.headers, "Authorization: Bearer t") == 1;
  };
  EXPECT_TRUE(has_token("https://hf.co/a", "https://huggingface.co/a"));
  EXPECT_TRUE(has_token("https://huggingface.co/a", "https://hf.co:443/a"));
  for (const char* other : {"https://cdn-lfs.hf.co/a", "http://hf.co/a", "https://hf.co:8/a"}) {
    EXPECT_FALSE(has_token("https://hf.co/a", other)) << other;
    EXPECT_FALSE(has_token(other, "https://hf.co/a")) << other;
  }
}

TEST(RateLimit, TheLastQuotaThatIsUsedUpDecides) {
  const auto renewal = [](long status, const char* header) {
    return remote::Reply{.status = status, .headers = {{"ratelimit", header}}}.quota_renewal();
  };
  EXPECT_EQ(renewal(429, R"("a";r=0;t=7, "b"; t = 9; r = 0, "c";r=1;t=60)"),
            std::chrono::seconds{9});
  EXPECT_FALSE(renewal(503, R"("a";r=0;t=7)"));
  for (const char* header : {"", R"("a";r=1;t=7)", R"("a";r=0)", R"("a";r=0;t=-1)"}) {
    EXPECT_FALSE(renewal(429, header)) << header;
  }
}

TEST(ContentRange, OnlyAValidOneIsTaken) {
  const remote::ContentRange sent = remote::parse_content_range("Bytes 5-9/10").value();
  EXPECT_EQ(std::tuple(sent.range.offset, sent.range.length, sent.total), std::tuple(5U, 5U, 10U));
  for (const char* text : {"", "bytes", "bytes */10", "bytes 5-9/*", "bytes 5-4/9", "bytes 5-9/9",
                           "bytes -5/9", "items 0-1/2", "bytes 0-1/18446744073709551615"}) {
    EXPECT_FALSE(remote::parse_content_range(text)) << text;
  }
}

TEST(BackOff, DoublesUpToABound) {
  EXPECT_DOUBLE_EQ(remote::back_off(1, 0).count(), 0.05);
  EXPECT_DOUBLE_EQ(remote::back_off(3, 1).count(), 0.4);
  EXPECT_DOUBLE_EQ(remote::back_off(100, 1).count(), 5);
}

/// Serves ranges of some bytes on loopback, and cuts every third reply in half.
class CuttingServer {
 public:
  explicit CuttingServer(std::span<const std::byte> bytes) : bytes_{bytes} {
    sockaddr_in address{};
    address.sin_family = AF_INET;
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    auto* const any = reinterpret_cast<sockaddr*>(&address);
    socklen_t size = sizeof(address);
    EXPECT_EQ(::bind(listener_.get(), any, size), 0);
    EXPECT_EQ(::listen(listener_.get(), 256), 0);
    EXPECT_EQ(::getsockname(listener_.get(), any, &size), 0);
    url_ = fmt::format("http://127.0.0.1:{}/data", ntohs(address.sin_port));
    thread_ = std::jthread{[this] {
      while (const base::Descriptor client{::accept(listener_.get(), nullptr, nullptr)}) {
        answer(client.get());
      }
    }};
  }
  CuttingServer(const CuttingServer&) = delete;
  CuttingServer& operator=(const CuttingServer&) = delete;
  ~CuttingServer() { ::shutdown(listener_.get(), SHUT_RDWR); }

  [[nodiscard]] const std::string& url() const { return url_; }

 private:
  void answer(int client) {
    std::string request;
    for (char letter = 0; !request.ends_with("\r\n\r\n"); request += letter) {
      if (::recv(client, &letter, 1, 0) != 1) return;
    }
    const std::string range = request.substr(request.find("bytes=") + 6);
    const std::size_t first = std::stoul(range);
    const std::size_t last = std::stoul(range.substr(range.find('-') + 1));
    const std::size_t length = last + 1 - first;
    const std::string head = fmt::format(
        "HTTP/1.1 206 \r\nConnection: close\r\nContent-Length: {}\r\nETag: \"1\"\r\n"
        "Content-Range: bytes {}-{}/{}\r\n\r\n",
        length, first, last, bytes_.size());
    ::send(client, head.data(), head.size(), MSG_NOSIGNAL);
    ::send(client, &bytes_[first], ++replies_ % 3 == 0 ? length / 2 : length, MSG_NOSIGNAL);
  }

  std::span<const std::byte> bytes_;
  base::Descriptor listener_{::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
  std::string url_;
  unsigned replies_ = 0;
  std::jthread thread_;
};

TEST(Remote, ReadsAndGathersAreWholeThoughRepliesAreCut) {
  ::setenv("no_proxy", "*", 1);
  ::setenv("HEADRACE_HTTP_ATTEMPTS", "30", 1);
  const Bytes bytes = random_bytes(12 * mib);
  const CuttingServer server{bytes};
  const File file{server.url(), Mode::read, Engine{}};
  const Device target = gpu_count() > 0 ? gpu : Device::host();
  Buffer whole = poisoned(bytes.size(), target);
  const Transfer read = file.read_async(whole);

  const std::array<std::uint64_t, 6> offsets{9 * mib, 0, mib + 10, mib, mib + 10, 65'000};
  const std::array<std::uint64_t, 6> lengths{mib, 9, 5, 300 * kib, 0, 1000};
  Bytes expected;
  for (std::size_t i = 0; i < offsets.size(); ++i) {
    const auto row = part(bytes, offsets[i], lengths[i]);
    expected.insert(expected.end(), row.begin(), row.end());
  }
  Buffer rows = poisoned(expected.size(), target);
  file.gather(rows, offsets, lengths);
  EXPECT_TRUE(same_bytes(download(rows), expected));
  EXPECT_EQ(read.wait().bytes, bytes.size());
  EXPECT_TRUE(same_bytes(download(whole), bytes));
}

}  // namespace
}  // namespace headrace
