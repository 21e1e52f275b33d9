#include "base/shared_library.hpp"
#include "support/test.hpp"

namespace headrace::base {
namespace {

namespace fs = std::filesystem;

class LibrarySearch : public testing::Test {
 protected:
  LibrarySearch() {
    fs::create_directories(packages_ / "nvidia/made_up/lib");
    set_package_folders({packages_.path()});
  }
  ~LibrarySearch() override { set_package_folders({}); }

  [[nodiscard]] const Folder& packages() const { return packages_; }

 private:
  Folder packages_;
};

TEST_F(LibrarySearch, FindsALibraryAmongPythonsPackages) {
  const fs::path link = packages() / "nvidia/made_up/lib/libmade_up.so.1";
  const fs::path real = find_library({"libm", {"libm.so.6"}, ""});
  fs::create_symlink(real, link);
  const WantedLibrary wanted{"it", {"libmade_up.so.2", "libmade_up.so.1"}, ""};
  EXPECT_TRUE(fs::equivalent(find_library(wanted), real));
}

TEST_F(LibrarySearch, SaysHowToInstallALibraryThatIsMissingOrBroken) {
  const auto find = [] { (void)find_library({"it", {"libbroken.so"}, "pip install it"}); };
  EXPECT_TRUE(fails_with(ErrorCode::unsupported, "there is no libbroken.so", find));
  packages().write("nvidia/made_up/lib/libbroken.so", "text");
  EXPECT_TRUE(fails_with(ErrorCode::unsupported, "made_up/lib/libbroken.so", find));
  EXPECT_TRUE(fails_with(ErrorCode::unsupported, "`pip install it`", find));
}

}  // namespace
}  // namespace headrace::base
