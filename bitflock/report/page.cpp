#include "bitflock/report/page.h"

#include <yaml-cpp/binary.h>

#include "bitflock/base/text.h"
#include "bitflock/data/raster.h"

namespace bitflock {
namespace {

constexpr const char* kHead = R"(<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<link rel="icon" href="data:,">
<style>
body{font:15px/1.45 system-ui,sans-serif;max-width:66em;margin:2em auto;padding:0 1em;color:#1d2430;background:#fff}
h1{font-size:1.6em;margin:0;overflow-wrap:anywhere}
h2{font-size:1.15em;margin:1.8em 0 .2em;padding-bottom:.2em;border-bottom:2px solid #0072b2}
h3{font-size:1em;margin:1em 0 .2em}
p{margin:.3em 0 .7em;color:#55606e;overflow-wrap:anywhere}
table{border-collapse:collapse;margin:.6em 0;font-variant-numeric:tabular-nums;display:block;overflow-x:auto}
td,th{padding:.2em .9em;text-align:left;border-bottom:1px solid #e2e6ea}
.numbers td+td,.numbers th+th{text-align:right}
figure{display:inline-block;margin:.4em .7em .6em 0;vertical-align:top;max-width:100%}
figcaption{font-size:12.5px;width:0;min-width:100%;overflow-wrap:anywhere;white-space:pre-line}
img{display:block;max-width:100%}
img.small{width:110px;image-rendering:pixelated}
svg{max-width:100%;font-size:12px;display:block}
.key{white-space:nowrap;margin-right:1em}
summary{cursor:pointer;color:#0072b2}
pre{background:#f4f6f8;padding:1em;overflow-x:auto}
</style>)";

}  // namespace

std::string escaped(std::string_view text) {
  std::string safe;
  for (const char letter : as_utf8(text)) {
    const bool is_markup = std::string_view("<>&\"'").find(letter) != std::string_view::npos;
    safe += is_markup ? fmt::format("&#{};", int{letter}) : std::string(1, letter);
  }
  return safe;
}

std::string html_page(std::string_view title, std::string_view body) {
  return fmt::format(
      "<!doctype html>\n<html lang=\"en\"><head>{}{}</head>\n<body>{}{}</body></html>\n", kHead,
      html_element("title", title), html_element("h1", title), body);
}

std::string html_element(std::string_view tag, std::string_view text) {
  return fmt::format("<{0}>{1}</{0}>\n", tag, escaped(text));
}

std::string html_section(std::string_view heading, std::string_view about, std::string_view body) {
  if (body.empty()) return "";
  return fmt::format("<section>{}{}{}</section>\n", html_element("h2", heading),
                     about.empty() ? "" : html_element("p", about), body);
}

std::string html_details(std::string_view heading, std::string_view body) {
  if (body.empty()) return "";
  return fmt::format("<details>{}{}</details>\n", html_element("summary", heading), body);
}

std::string html_table(const std::vector<Names>& rows) {
  if (rows.size() < 2) return "";
  const std::string& last = rows.back().back();
  const bool of_numbers = last.find_first_not_of("0123456789+-.,:% ") == std::string::npos;
  std::string html = of_numbers ? R"(<table class="numbers">)" : "<table>";
  for (const Names& row : rows) {
    html += "<tr>";
    for (const std::string& cell : row)
      html += html_element(&row == rows.data() ? "th" : "td", cell);
    html += "</tr>";
  }
  return html + "</table>\n";
}

Json stored_picture(const Image& image, std::string_view caption, bool lossless) {
  const std::string file = lossless ? encode_png(image) : encode_jpeg(image, 85);
  return {{"caption", as_utf8(caption)},
          {"height", image.height},
          {"width", image.width},
          {"type", lossless ? "image/png" : "image/jpeg"},
          {"base64",
           YAML::EncodeBase64(reinterpret_cast<const unsigned char*>(file.data()), file.size())}};
}

std::string html_picture(const Json& stored) {
  constexpr int kNarrowest = 110;
  const auto text = [&](const char* key) { return stored.at(key).get<std::string>(); };
  return fmt::format(R"(<figure><img alt=""{} src="data:{};base64,{}">{}</figure>)",
                     stored.at("width") < kNarrowest ? R"( class="small")" : "",
                     escaped(text("type")), escaped(text("base64")),
                     html_element("figcaption", text("caption")));
}

}  // namespace bitflock
