#pragma once

#include <cstdlib>
#include <string_view>

namespace headrace {

// The targets. Each may throw an `Error` to refuse its input. Any other exception is a finding.
void fuzz_codec(std::string_view input);
void fuzz_cubin(std::string_view input);
void fuzz_distcp(std::string_view input);
void fuzz_fatbin(std::string_view input);
void fuzz_hrz(std::string_view input);
void fuzz_http_reply(std::string_view input);
void fuzz_npy(std::string_view input);
void fuzz_pickle(std::string_view input);
void fuzz_ptx(std::string_view input);
void fuzz_pytorch(std::string_view input);
void fuzz_safetensors(std::string_view input);
void fuzz_shard_index(std::string_view input);
void fuzz_url(std::string_view input);
void fuzz_zip(std::string_view input);

inline void require(bool holds) {
  if (!holds) std::abort();
}

}  // namespace headrace
